"""The rules for what is wrong with a graph. They read it and run nothing."""
