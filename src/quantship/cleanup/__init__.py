"""What `gc` deletes from a home: all that no release refers to and no process uses."""
