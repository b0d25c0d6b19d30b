"""One servicer for each service in protos/."""

from outboard_server.service.servicers.clients import Clients
from outboard_server.service.servicers.core import Core
from outboard_server.service.servicers.functions import Functions
from outboard_server.service.servicers.inference import Inference
from outboard_server.service.servicers.jobs import Jobs
from outboard_server.service.servicers.models import Models
from outboard_server.service.servicers.monitoring import Monitoring
from outboard_server.service.servicers.snapshots import Snapshots
from outboard_server.service.servicers.transformations import Transformations
from outboard_server.service.servicers.workspaces import Workspaces

SERVICERS = (
    Clients, Core, Functions, Inference, Jobs, Models, Monitoring, Snapshots, Transformations,
    Workspaces,
)  # fmt: skip
