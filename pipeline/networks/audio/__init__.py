"""The networks that turn sound into codes and voices, and codes back into sound."""
