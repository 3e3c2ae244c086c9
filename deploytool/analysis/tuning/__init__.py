"""`tune`: which suppression settings score best on labelled images."""
