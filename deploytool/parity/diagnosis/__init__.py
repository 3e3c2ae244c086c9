"""Why a candidate failed. Theories are tried on a sample of images, to see which explain the differences."""
