"""What each process under ``snugpack run`` does before its program begins."""

import atexit
import os

from wrapt import register_post_import_hook

from snugpack.everywhere import tally


def start() -> None:
    if tally.FILE not in os.environ:
        return
    # The program may set CUDA_VISIBLE_DEVICES or HF_HOME before it imports torch, so this must not come first.
    register_post_import_hook("snugpack.everywhere.trainers:pack_trainers", "transformers.trainer")
    if tally.OWNER not in os.environ:
        os.environ[tally.OWNER] = str(os.getpid())
    if os.environ[tally.OWNER] == str(os.getpid()):
        atexit.register(tally.report, os.getpid(), os.environ[tally.FILE])
