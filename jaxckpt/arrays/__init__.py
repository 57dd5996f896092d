"""Arrays as descriptions, boxes of them, and arrays that are not read yet."""
