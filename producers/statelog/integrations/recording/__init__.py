"""What all adapters share. An adapter tells a RecordedRun what its framework does, and this logs it.

- Nothing here raises into the user's run. What could not be logged is itself logged, and raises an alert.
- No call waits for the network, except settle(). An adapter calls that before a tool runs, so that the call
  is in the journal before it has any effect, and at the end of a run, so that another machine can go on.
"""

from statelog.integrations.recording.calls import OpenCall
from statelog.integrations.recording.forms import MessageForms, logged_form
from statelog.integrations.recording.recorder import Recorder, Tags, require
from statelog.integrations.recording.run import RecordedRun, current_run

__all__ = [
    "MessageForms",
    "OpenCall",
    "RecordedRun",
    "Recorder",
    "Tags",
    "current_run",
    "logged_form",
    "require",
]
