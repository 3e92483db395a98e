"""Files as release 0.1 read them, kept so that importing one of them again makes the very same records.

It serves only the agents that release 0.1 stored. Its faults are in their records, so mend nothing here.
"""
