"""The static data of vessels: names, types and dimensions."""

from dataclasses import dataclass
from typing import Any

import numpy as np

# The ship types of ITU-R M.1371, with the names that the Danish Maritime Authority's files have for them.
_TYPE_NAMES = {
    **dict.fromkeys(range(20, 30), "WIG"),
    **dict(enumerate(["Fishing", "Towing", "Towing long/wide", "Dredging", "Diving", "Military", "Sailing"], 30)),
    37: "Pleasure",
    **dict.fromkeys(range(40, 50), "HSC"),
    **dict(enumerate(["Pilot", "SAR", "Tug", "Port tender", "Anti-pollution", "Law enforcement"], 50)),
    58: "Medical",
    **{code: ("Passenger", "Cargo", "Tanker", "Other")[code // 10 - 6] for code in range(60, 100)},
}


@dataclass(frozen=True)
class Vessels:
    """The static data of V vessels. Unknown numbers are NaN, and unknown text is None.

    Attributes:
        mmsis: (V,) in ascending order.
        names: (V,) text.
        types: (V,) names or codes of ship types.
        lengths: (V,) in meters.
        beams: (V,) in meters.
        center_offsets: (V, 2) meters forward and to starboard from the antenna to the center of the hull.
    """

    mmsis: np.ndarray
    names: np.ndarray
    types: np.ndarray
    lengths: np.ndarray
    beams: np.ndarray
    center_offsets: np.ndarray

    @classmethod
    def from_columns(cls, columns: dict[str, np.ndarray], mmsis: np.ndarray) -> "Vessels":
        """Select the sorted `mmsis` from the result of `ReportDatabase.query_static_data`."""
        indices = np.searchsorted(columns["mmsi"], mmsis)
        columns = {key: values[indices] for key, values in columns.items()}
        # (V, 2, 2) distances from the antenna to the bow and stern, and to starboard and port.
        distances = np.column_stack([columns[f"to_{side}"] for side in ("bow", "stern", "starboard", "port")])
        distances = distances.reshape(-1, 2, 2)
        sizes, totals = np.column_stack([columns["length"], columns["beam"]]), np.nansum(distances, axis=2)
        sizes = np.where(np.isnan(sizes) & (totals > 0), totals, sizes)
        # A distance of 0 is NaN here: it is how a transponder says that the antenna's position is not available.
        offsets = (distances[..., 0] - distances[..., 1]) / 2
        return cls(mmsis, columns["name"], columns["type"], sizes[:, 0], sizes[:, 1], offsets)

    def get_fields(self, index: int) -> dict[str, Any]:
        """Return the record keys that identify a vessel. Unknown values are None or NaN."""
        ship_type = self.types[index]
        if ship_type and (code := ship_type.removesuffix(".0")).isdecimal():
            ship_type = _TYPE_NAMES.get(int(code), code)
        return {
            "mmsi": int(self.mmsis[index]),
            "ais_name": self.names[index],
            "ais_type": ship_type,
            "ais_length_m": float(self.lengths[index]),
        }
