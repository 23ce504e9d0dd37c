"""Model file headers, training checkpoints, Detectron2's weight files and initial weights."""
