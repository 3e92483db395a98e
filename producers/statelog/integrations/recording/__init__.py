"""What all adapters share. An adapter tells a RecordedRun what its framework does, and this logs it.

- Only a run's `guard` raises into the user's run. What could not be logged is itself logged, and raises an
  alert.
- Only the guard and settle() wait for the network. The guard settles before a tool runs, so that the call is
  in the journal before it has any effect. An adapter does at a run's end, so that another machine can go on.
"""

from statelog.integrations.recording.calls import OpenCall
from statelog.integrations.recording.forms import MessageForms, logged_form
from statelog.integrations.recording.guarded import Guarded
from statelog.integrations.recording.recorder import Recorder, Tags, require
from statelog.integrations.recording.run import RecordedRun, current_run

__all__ = [
    "Guarded",
    "MessageForms",
    "OpenCall",
    "RecordedRun",
    "Recorder",
    "Tags",
    "current_run",
    "logged_form",
    "require",
]
