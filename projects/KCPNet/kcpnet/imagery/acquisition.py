"""When each point of a scene was imaged, and how far a radar displaces a moving ship there."""

import math
from dataclasses import asdict, dataclass, replace
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any

import numpy as np

from .acquisition_time import parse_time
from .geo.local_frame import EARTH_RADIUS_METERS, LocalFrame, bearings_to_vectors

if TYPE_CHECKING:
    from .products.product import Product
    from .scene import Scene

# The range of the true time minus the scene's time in seconds, by the meaning of the scene's time.
_GRID_TIME_ERRORS = (-1.0, 1.0)  # A TOPS burst images a point within a second of its zero-Doppler time.
_CENTER_TIME_ERRORS = (-15.0, 15.0)  # The center of a Sentinel-2 tile or a Landsat scene, which may have been cropped.
_DATATAKE_TIME_ERRORS = (-60.0, 2280.0)  # The start of a Sentinel-2 datatake, which is up to 15,000 km long.
_DEFAULT_TIME_ERRORS = (-60.0, 60.0)  # Any instant of a Sentinel-1 slice, or a time that may have no seconds.

# Sentinel-1, Sentinel-2 and Landsat have sun-synchronous orbits that are within 0.3° and 2% of these values.
_INCLINATION_DEGREES = 98.3
_GROUND_SPEED = 6750.0  # In m/s, like the next two.
_EQUATOR_SPEED = 465.0
_SENTINEL1_ORBITAL_SPEED = 7590.0
_SENTINEL1_ORBIT_RADIUS_METERS = 7_075_000.0
_SENTINEL1_GROUND_RANGE_METERS = 490_000.0  # From the nadir to the center of the Interferometric Wide swath.
_NOMINAL_SHIFT_FACTOR_ERROR = 15.0  # The factor is 53 s at the near edge of that swath, and 91 s at the far edge.
_GRID_SHIFT_FACTOR_ERROR = 4.0  # Allows for AIS's errors of speed and course.
_UNKNOWN_SHIFT_FACTOR_ERROR = 50.0
_MAX_NOMINAL_LATITUDE = 75.0  # Nearer to a pole, the local time does not determine the direction of a pass.
_MAX_LOCAL_TIME_ERROR_HOURS = 3.0


@dataclass(frozen=True)
class Acquisition:
    """The timing and viewing geometry of a scene, as linear functions of the position in `LocalFrame(origin)`.

    Attributes:
        time: when `origin` was imaged, in UTC.
        time_error_s: the range of the true time minus `time`. The error is the same for the whole scene.
        origin: a longitude and a latitude in the scene.
        track_heading_deg: the direction in which the sensor swept the ground, clockwise from north at `origin`.
        seconds_per_meter: the time gradient in that direction, or 0 if the direction is unknown.
        shift_factor_s: a radar images a ship this many meters back along the track for each m/s at which the ship moves
            to the right of the track. It is slant range × sin(incidence angle) / orbital speed, at `origin`. It is 0
            for an optical sensor, and for a radar of unknown geometry.
        shift_factor_error_s: its standard error, which is 0 only for an optical sensor.
        gsd_m: the ground sample distance.
    """

    time: datetime
    time_error_s: tuple[float, float]
    origin: tuple[float, float]
    track_heading_deg: float = 0.0
    seconds_per_meter: float = 0.0
    shift_factor_s: float = 0.0
    shift_factor_error_s: float = 0.0
    gsd_m: float = 10.0

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Acquisition":
        """Restore the result of `describe_acquisition`."""
        acquisition = cls(**fields)
        return replace(acquisition, time=datetime.fromisoformat(fields["time"]))

    def compute_times(self, points: np.ndarray) -> np.ndarray:
        """Return the (N,) Unix times at which (N, 2) points of the local frame were imaged."""
        return self.time.timestamp() + points @ bearings_to_vectors(self.track_heading_deg) * self.seconds_per_meter

    def compute_azimuth_shifts(self, points: np.ndarray, velocities: np.ndarray) -> np.ndarray:
        """Return the (N, 2) displacements in the image of ships at (N, 2) points with (N, 2) velocities in m/s."""
        if not self.shift_factor_s:
            return np.zeros_like(points)
        forward, right = bearings_to_vectors(self.track_heading_deg + np.array([0, 90]))
        factors = self.shift_factor_s + _compute_shift_factor(points @ right)
        return -(factors * (velocities @ right))[:, None] * forward


@dataclass(frozen=True)
class Timing:
    """What a product's metadata declares about its time.

    Attributes:
        time: the product's time. The other attributes do not describe a time that has replaced it.
        is_tile_time: whether it is the sensing time of a Sentinel-2 tile, rather than the start of the datatake.
        acquisition: the result of `fit_radar_acquisition`, if the product has a geolocation grid.
    """

    time: datetime | None = None
    is_tile_time: bool = False
    acquisition: Acquisition | None = None


def get_timing(product: "Product", time: datetime | None) -> Timing:
    """Return the timing of an opened product, whose scene has `time`."""
    # Catalogs differ: an item's time is either the tile's sensing time, or that in the identifier of the datatake.
    datatake_time = parse_time(
        str(product.properties.get("s2:datatake_id") or product.properties.get("s2:product_uri"))
    )
    is_after_datatake_start = bool(time and datatake_time and time - datatake_time > timedelta(seconds=2))
    return Timing(time, product.has_tile_time or is_after_datatake_start, product.acquisition)


def fit_radar_acquisition(lonlat: np.ndarray, times: list[datetime], ground_ranges: np.ndarray) -> Acquisition:
    """Fit an acquisition to the N points of a Sentinel-1 geolocation grid.

    Args:
        lonlat: (N, 2) longitudes and latitudes.
        times: their zero-Doppler times.
        ground_ranges: their (N,) slant ranges × sin(incidence angle), in meters.
    """
    longitude, latitude = lonlat[len(lonlat) // 2].tolist()
    predictors = np.column_stack([LocalFrame((longitude, latitude)).project(lonlat), np.ones(len(lonlat))])
    targets = np.column_stack([[(time - times[0]).total_seconds() for time in times], ground_ranges])
    (east_slope, _), (north_slope, _), (seconds, ground_range) = np.linalg.lstsq(predictors, targets, rcond=None)[0]
    return Acquisition(
        times[0] + timedelta(seconds=seconds),
        _GRID_TIME_ERRORS,
        (longitude, latitude),
        math.degrees(math.atan2(east_slope, north_slope)) % 360,
        math.hypot(east_slope, north_slope),
        float(ground_range) / _SENTINEL1_ORBITAL_SPEED,
        _GRID_SHIFT_FACTOR_ERROR,
    )


def describe_acquisition(scene: "Scene") -> dict[str, Any] | None:
    """Return the JSON form of a scene's `Acquisition`, or None if it has no time or no georeference."""
    if not (scene.time and scene.georeference):
        return None
    timing = scene.timing
    if timing.acquisition:
        acquisition = timing.acquisition
    else:
        longitude, latitude = scene.georeference.to_map(np.array([scene.width, scene.height]) / 2).tolist()
        acquisition = estimate_acquisition(scene.time, (longitude, latitude), scene.sensor, timing.is_tile_time)
    if scene.time != timing.time:
        acquisition = replace(acquisition, time=scene.time, time_error_s=_DEFAULT_TIME_ERRORS)
    return asdict(acquisition) | {"time": acquisition.time.isoformat(), "gsd_m": max(scene.georeference.gsd)}


def _compute_shift_factor(ground_range: Any) -> Any:
    """Return Sentinel-1's shift factor in seconds at `ground_range` meters from the nadir. It is linear to 0.3%."""
    return ground_range / EARTH_RADIUS_METERS * _SENTINEL1_ORBIT_RADIUS_METERS / _SENTINEL1_ORBITAL_SPEED


def estimate_acquisition(
    time: datetime, origin: tuple[float, float], sensor: str | None, is_tile_time: bool = False
) -> Acquisition:
    """Return the acquisition that follows from a sensor's nominal orbit, for a scene at `origin`. See `Timing`."""
    errors = {
        "landsat": _CENTER_TIME_ERRORS,
        "sentinel2": _CENTER_TIME_ERRORS if is_tile_time else _DATATAKE_TIME_ERRORS,
    }
    acquisition = Acquisition(time, errors.get(sensor or "", _DEFAULT_TIME_ERRORS), origin)
    longitude, latitude = origin
    is_polar = abs(latitude) > _MAX_NOMINAL_LATITUDE
    if sensor in ("sentinel2", "landsat") and not is_polar:
        heading = _compute_ground_track_heading(latitude, is_ascending=False)
        return replace(acquisition, track_heading_deg=heading, seconds_per_meter=1 / _GROUND_SPEED)
    if sensor != "sentinel1":
        return acquisition
    # Sentinel-1 crosses the equator southward at 06:00 local time, and northward at 18:00.
    local_hour = (time.hour + time.minute / 60 + longitude / 15) % 24
    if is_polar or abs(local_hour % 12 - 6) > _MAX_LOCAL_TIME_ERROR_HOURS:
        return replace(acquisition, shift_factor_error_s=_UNKNOWN_SHIFT_FACTOR_ERROR)
    is_ascending = local_hour > 12
    # The swath is to the right of the ground track, where the meridians have another direction.
    convergence = math.degrees(_SENTINEL1_GROUND_RANGE_METERS / EARTH_RADIUS_METERS * math.tan(math.radians(latitude)))
    heading = _compute_ground_track_heading(latitude, is_ascending) + (convergence if is_ascending else -convergence)
    return replace(
        acquisition,
        track_heading_deg=heading % 360,
        seconds_per_meter=1 / _GROUND_SPEED,
        shift_factor_s=_compute_shift_factor(_SENTINEL1_GROUND_RANGE_METERS),
        shift_factor_error_s=_NOMINAL_SHIFT_FACTOR_ERROR,
    )


def _compute_ground_track_heading(latitude: float, is_ascending: bool) -> float:
    cos_latitude = math.cos(math.radians(latitude))
    east = math.cos(math.radians(_INCLINATION_DEGREES)) / cos_latitude
    north = math.sqrt(1 - east**2) * (1 if is_ascending else -1)
    return math.degrees(math.atan2(east - _EQUATOR_SPEED / _GROUND_SPEED * cos_latitude, north)) % 360
