"""The types of what a run stores, shared by the stages that write them and the reports that read them.

The ledgers of every release must still load. So no field is renamed or removed, and a new one has a default.
"""
