#!/usr/bin/env python
"""The training script of a Detectron2 project, equivalent to `kcpnet train`.

Without --data, DATASETS.TRAIN and DATASETS.TEST are names in DatasetCatalog. Register custom datasets before `main`.
"""

import sys

from kcpnet.cli import main

if __name__ == "__main__":
    sys.argv.insert(1, "train")
    sys.exit(main())
