"""Each runtime's `execute` section, registered in `manifest.model`. A workflow's is in `manifest.workflow`.

The code that runs a runtime has the same name in `skillyard_worker.runtimes`.
"""
