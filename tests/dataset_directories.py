"""Helpers that write small dataset directories and summarize loaded datasets."""

from label_files import make_bndbox_xml, make_voc_xml, write_file, write_image

SPLITS = {"train": ["a", "b"], "val": ["c"], "test": ["d"]}
VOC_XML = make_voc_xml(make_bndbox_xml([48, 40.5, 72, 49.5]))  # The same box as `label_files.YOLO_ROW`.


def get_stems_by_split(dataset):
    """Return the image stems of the train, val and test splits that `dataset` has."""
    return {
        split: [sample.path.stem for sample in dataset.splits[split]] for split in SPLITS if split in dataset.splits
    }


def count_ships(dataset):
    """Return the number of boxes in the train, val and test splits."""
    return sum(len(sample.boxes) for sample in dataset.get_samples(*get_stems_by_split(dataset)))


def write_images_and_labels(root, image_template, label_template, content, stems="abcd"):
    """Write an image and a label file with `content` for each stem, which replaces `{}` in the path templates."""
    for stem in stems:
        write_image(root / image_template.format(stem))
        write_file(root / label_template.format(stem), content)


def write_split_lists(root, path_template, line_template):
    """Write a list for each of `SPLITS`. `{}` is the split in `path_template` and the stem in `line_template`."""
    for split, stems in SPLITS.items():
        write_file(root / path_template.format(split), "".join(line_template.format(stem) + "\r\n" for stem in stems))
