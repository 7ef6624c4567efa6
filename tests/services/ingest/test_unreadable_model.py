"""Why the ingest server cannot read a model is for the operator alone."""

import pytest
from prometheus_client import CollectorRegistry

from draftmesh.errors import DraftmeshError
from draftmesh.services.ingest.metrics import IngestMetrics
from draftmesh.services.ingest.models import IngestModel, IngestModels
from draftmesh.services.ingest.settings import IngestSettings
from draftmesh.shared.store.base import OPERATOR


@pytest.mark.parametrize("tenant", [OPERATOR, "ann"])
async def test_a_tenant_is_not_told_the_path(tmp_path, tenant):
    models = IngestModels(IngestSettings(), CollectorRegistry())
    model = IngestModel("tiny", str(tmp_path / "gone"), IngestMetrics(CollectorRegistry(), "tiny"))
    with pytest.raises(DraftmeshError, match="cannot read the files of 'tiny'") as raised:
        await models.path_of(model, tenant)
    assert (str(tmp_path) in str(raised.value)) == (tenant == OPERATOR)
