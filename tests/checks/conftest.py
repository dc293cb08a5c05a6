from tests.support.cuda import cuda, sabotage
from tests.support.nvml import nvml, nvml_library
from tests.support.sysfs import tree

__all__ = ["cuda", "nvml", "nvml_library", "sabotage", "tree"]
