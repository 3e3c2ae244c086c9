"""Whether sets of boxes, such as results files and labels, describe the same images in the same terms."""
