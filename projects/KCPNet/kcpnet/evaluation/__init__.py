"""Evaluation against ground truth: COCO metrics, rotated AP, plots and an error gallery."""
