"""The fork server's last import: a job's garbage collector then skips, and so never copies, all that torch made."""

import gc

gc.freeze()
