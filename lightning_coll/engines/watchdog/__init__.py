"""Notices hangs and deaths, names the rank and the line, and ends the job.

Each rank's thread posts a *beat* to the job's store twice a second. One rank, the *judge*, reads all beats and, if
there is a verdict, reports it and posts a *notice* on which the others act. A rank that cannot reach the store judges
from what it knows. Nothing here uses a collective once the link is open.

Beats stop whether a rank is frozen or dead. It is known to be dead when a rank on the same host finds its process
gone, when a collective breaks, or, for rank 0, when the store closes without a farewell.
"""
