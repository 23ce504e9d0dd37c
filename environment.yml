# For a machine without an NVIDIA driver. The version bounds are the tested releases.
name: kcpnet
channels:
  - conda-forge
dependencies:
  - python=3.12
  - detectron2=0.6
  - pytorch=2.10
  - torchvision=0.25
  - timm>=1.0.27,<1.1
  - numpy>=2.5,<2.6
  - safetensors=0.8
  - tensorboard=2.20
  - pycocotools=2.0
  - py-opencv=4.13
  - lxml=6.1
  - rasterio=1.5
  - libgdal-jp2openjpeg=3.12  # conda-forge ships GDAL's JPEG 2000 driver as a separate package.
  - shapely=2.2
  - filelock=4
  - platformdirs=4
  - scikit-image=0.26
  - matplotlib-base=3.11
  - pip
