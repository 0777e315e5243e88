"""Every task, in the order in which a model is tried for each."""

from engines.core.plan import TaskName
from engines.tasks.classify import Classify
from engines.tasks.detect import Detect
from engines.tasks.features import Features
from engines.tasks.pose import Pose
from engines.tasks.raw import Raw
from engines.tasks.segment import Segmentation
from engines.tasks.task import Task

TASKS: dict[TaskName, Task] = {
    task.name: task for task in (Detect(), Segmentation(), Pose(), Classify(), Features(), Raw())
}
