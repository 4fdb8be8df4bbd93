import os

# These need packages that only `make test-projects` installs.
collect_ignore_glob = [] if os.environ.get("TESTS_PROJECTS") else ["test_*.py"]
