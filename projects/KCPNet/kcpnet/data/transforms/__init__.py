"""Training augmentation: crops, mosaics, and geometric and photometric transforms."""
