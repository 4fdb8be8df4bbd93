"""The data-parallel core. ``data_parallel.py`` is the way in; the other files are its parts."""
