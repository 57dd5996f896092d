"""Functions from stored trees to stored trees. None of them reads an array before it must."""
