"""The recipe's JSON Schema, for editors. It takes the loose forms that the loader takes."""

import json
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from quantship.recipe.fields import lower, upper
from quantship.recipe.model import Recipe

SCHEMA_NAME = "quantship-recipe.schema.json"


def recipe_schema() -> str:
    return json.dumps(Recipe.model_json_schema(schema_generator=_AsTyped), indent=2) + "\n"


class _AsTyped(GenerateJsonSchema):
    def function_before_schema(self, schema: Any) -> dict[str, Any]:
        """Such a value is tidied before it is checked: any case, one string for a list, a size with its unit."""
        strict = super().function_before_schema(schema)
        if "enum" in strict and schema["function"]["function"] in (lower, upper):
            cases = (case(word) for word in strict["enum"] for case in (str.lower, str.upper, str.capitalize))
            return strict | {"enum": list(dict.fromkeys((*strict["enum"], *cases)))}
        is_a_section = "$ref" in strict or "properties" in strict
        return (
            strict
            if is_a_section
            else {"anyOf": [strict, {"type": ["string", "number", "boolean", "array", "object"]}]}
        )

    def model_schema(self, schema: Any) -> dict[str, Any]:
        """A section whose lines are all comments is null."""
        section = super().model_schema(schema)
        for name, field in schema["cls"].model_fields.items():
            spellings = getattr(field.validation_alias, "choices", ())
            section["properties"] |= dict.fromkeys(spellings, section["properties"].get(name, {}))
        return section | {"type": ["object", "null"]}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False
