"""Reading imagery: scenes, satellite products, radiometric normalization, resampling and dehazing."""
