"""Multi-band satellite products: grouping their files, identifying their sensor and reading them as one scene.

Nothing in this package is specific to a sensor. File patterns, bands and calibration come from `imagery.sensors`.
"""
