"""The addressing and authentication rules of data providers: S3, Planetary Computer, Copernicus, bearer tokens."""

import os
import re
from urllib.parse import quote, unquote, urlencode, urlsplit

TOKEN_VARIABLE = "KCPNET_HTTP_TOKEN"
TOKEN_HOST_VARIABLE = "KCPNET_HTTP_TOKEN_HOST"
COPERNICUS_VARIABLES = ("CDSE_USERNAME", "CDSE_PASSWORD")

_COPERNICUS_TOKEN_URL = "https://identity.dataspace.copernicus.eu/auth/realms/CDSE/protocol/openid-connect/token"
_COPERNICUS_URL_PREFIXES = ("https://download.dataspace.copernicus.eu/", "https://zipper.dataspace.copernicus.eu/")
_LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")
_DEFAULT_SAS_URL = "https://planetarycomputer.microsoft.com/api/sas/v1/token"
# Planetary Computer's imagery accounts. The names of other Azure accounts must not be sent to its token service.
_PLANETARY_COMPUTER_HOST_REGEX = (
    r"(sentinel2l2a01|sentinel1euwest|sentinel1euwestrtc|landsateuwest|hls2euwest|naipeuwest)\.blob\.core\.windows\.net"
)


def is_s3_url(url: str) -> bool:
    """Return whether `url` has the form s3://BUCKET/KEY."""
    return url.lower().startswith("s3://")


def resolve_s3_url(url: str, region: str | None = None) -> str:
    """Return the HTTPS URL of the object at s3://BUCKET/KEY, at the global endpoint unless `region` is given."""
    bucket, _, key = url[len("s3://") :].partition("/")
    if not re.fullmatch(r"[\w.-]+", bucket) or not re.fullmatch(r"[a-z0-9-]*", region or ""):
        raise OSError("the S3 bucket name or region is invalid")
    key = quote(key, safe="/%")
    if endpoint := os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL"):
        return f"{endpoint.rstrip('/')}/{bucket}/{key}"
    host = f"s3.{region}.amazonaws.com" if region else "s3.amazonaws.com"
    # Amazon's wildcard certificate does not cover a bucket name that contains a dot.
    return f"https://{host}/{bucket}/{key}" if "." in bucket else f"https://{bucket}.{host}/{key}"


def get_file_path(url: str) -> str:
    """Return the decoded path of `url`. Copernicus Data Space's /Nodes(A)/Nodes(B.tif)/$value becomes /A/B.tif."""
    path = unquote(urlsplit(url).path)
    return re.sub(r"/Nodes\(([^/]+)\)", r"/\1", path.removesuffix("/$value")) if "/Nodes(" in path else path


def get_sas_request(url: str) -> tuple[str, dict[str, str]] | None:
    """Return the (URL, headers) that request a shared access signature (SAS), or None outside Planetary Computer."""
    parts = urlsplit(url)
    account = re.fullmatch(_PLANETARY_COMPUTER_HOST_REGEX, parts.netloc.lower())
    if not account or parts.scheme != "https":
        return None
    container = parts.path.lstrip("/").partition("/")[0]
    # These are the variables of Planetary Computer's own SDK.
    sas_url, key = os.environ.get("PC_SDK_SAS_URL") or _DEFAULT_SAS_URL, _read_secret("PC_SDK_SUBSCRIPTION_KEY")
    return f"{sas_url}/{account[1]}/{container}", {"Ocp-Apim-Subscription-Key": key} if key else {}


def get_login_request(url: str) -> tuple[str, bytes] | None:
    """Return the (URL, form) that request an access token, or None outside Copernicus or without its credentials."""
    username, password = (os.environ.get(variable) for variable in COPERNICUS_VARIABLES)
    if not (username and password and url.startswith(_COPERNICUS_URL_PREFIXES)):
        return None
    form = {"client_id": "cdse-public", "grant_type": "password", "username": username.strip(), "password": password}
    return _COPERNICUS_TOKEN_URL, urlencode(form).encode()


def get_authorization(url: str) -> dict[str, str]:
    """Return the Authorization header if the environment has a bearer token for the host and port of `url`."""
    token, parts = _read_secret(TOKEN_VARIABLE), urlsplit(url)
    if not token:
        return {}
    hosts = os.environ.get(TOKEN_HOST_VARIABLE, "").replace(",", " ").split()
    if not hosts:
        raise OSError(f"{TOKEN_VARIABLE} is set, so {TOKEN_HOST_VARIABLE} must name the host that may receive it")
    default_port = 443 if parts.scheme == "https" else 80
    allowed = [urlsplit(host if "//" in host else f"//{host}") for host in hosts]
    if (parts.hostname, parts.port or default_port) not in [(it.hostname, it.port or default_port) for it in allowed]:
        return {}
    if parts.scheme != "https" and parts.hostname not in _LOOPBACK_HOSTS:
        raise OSError(f"{TOKEN_VARIABLE} is not sent over unencrypted HTTP; use an https URL")
    return {"Authorization": f"Bearer {token}"}


def get_access_hint(url: str) -> str:
    """Return advice for a request for `url` that was answered with HTTP 401 or 403."""
    if is_s3_url(url):
        return "only public S3 objects are read, not private or requester-pays ones"
    if get_authorization(url):
        return f"the token in {TOKEN_VARIABLE} may have expired"
    if url.startswith((*_COPERNICUS_URL_PREFIXES, _COPERNICUS_TOKEN_URL)):
        return f"{' and '.join(COPERNICUS_VARIABLES)} must be those of a Copernicus Data Space account"
    if urlsplit(url).query:
        return "if the URL is signed, its signature may have expired"
    return f"if the server needs a bearer token, set {TOKEN_VARIABLE} and {TOKEN_HOST_VARIABLE}"


def _read_secret(variable: str) -> str:
    secret = os.environ.get(variable, "").strip()
    if not (secret.isascii() and secret.isprintable()):  # The error of `http.client` would quote the value.
        raise OSError(f"{variable} contains characters that are invalid in an HTTP header")
    return secret
