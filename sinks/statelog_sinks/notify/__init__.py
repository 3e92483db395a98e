"""Tells Alertmanager, webhooks and Slack about alerts."""

from statelog_sinks.notify.dispatcher import Dispatcher, Receivers
from statelog_sinks.notify.receiver import Timing

__all__ = ["Dispatcher", "Receivers", "Timing"]
