# For a machine with an NVIDIA driver. `make env` adds Detectron2 and the newest nvcc that the driver supports.
name: kcpnet
channels:
  - conda-forge
dependencies:
  - python=3.12
  - pip
  - pip:
      # The PyTorch wheels bundle their CUDA libraries, and run on any driver that supports CUDA 12.0 or later.
      - torch==2.10.*
      - torchvision==0.25.*
      - timm>=1.0.27,<1.1
      - numpy>=2.5,<2.7
      - pillow>=12,<14
      - opencv-python-headless==4.13.*
      # Dependencies of Detectron2.
      - black
      - cloudpickle==3.*
      - future
      - fvcore==0.1.5.*
      - hydra-core==1.3.*
      - iopath==0.1.9
      - pydot
      - setuptools<82
