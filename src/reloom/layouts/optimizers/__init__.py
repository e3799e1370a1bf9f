"""Adam's state as torch keeps it, which every layout that `--optimizer` knows builds on."""
