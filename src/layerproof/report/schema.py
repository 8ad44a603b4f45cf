"""The JSON Schema of report.json. `python -m layerproof.report.schema > docs/report.schema.json` publishes it."""

import json
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from layerproof.report.record import Report


class _WithoutFieldTitles(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: object) -> bool:
        return False


def report_schema() -> dict[str, Any]:
    schema = Report.model_json_schema(mode="serialization", schema_generator=_WithoutFieldTitles)
    schema["required"].insert(0, "schema_version")
    return {"$schema": GenerateJsonSchema.schema_dialect, **schema}


if __name__ == "__main__":
    print(json.dumps(report_schema(), indent=2))
