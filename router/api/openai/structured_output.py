"""The fields that ask for structured output: OpenAI's `response_format`, and those of vLLM and SGLang."""

from typing import Annotated, Any, Literal

from pydantic import Field, ValidationInfo, field_validator

from router.api.openai.unsupported import UNSUPPORTED_STRUCTURED_OUTPUT_FIELDS
from router.api.validation import ApiModel, load_json, validate
from router.errors import invalid
from router.query import OutputConstraint

Schema = dict[str, Any]
Texts = Annotated[list[str], Field(min_length=1, fail_fast=True)]

_ANY_OBJECT = {"type": "object"}


class NamedSchema(ApiModel):
    """The `json_schema` object of `response_format`."""

    name: str | None = None
    description: str | None = None
    schema_: Schema = Field(default=_ANY_OBJECT, alias="schema")
    strict: bool = True  # A schema is always enforced.


class Tag(ApiModel):
    """A span of the reply between two markers, whose content follows a JSON schema."""

    begin: str
    schema_: Schema = Field(alias="schema")
    end: str


class Tags(ApiModel):
    """Structural tags: the reply is free text, until a trigger starts one of the structures."""

    structures: list[Tag] = Field(min_length=1, max_length=128, fail_fast=True)
    triggers: Texts = Field(max_length=128)

    def to_constraint(self, param: str) -> OutputConstraint:
        return OutputConstraint("structural_tag", self.model_dump(by_alias=True), param)


def _read_tags(text: str | None, param: str) -> OutputConstraint | None:
    """Reads a structural tag that was given as a string of JSON."""
    if text is None:
        return None
    fields = load_json(text, param)
    for name in sorted(fields.keys() & UNSUPPORTED_STRUCTURED_OUTPUT_FIELDS):
        if fields[name] is not None:
            UNSUPPORTED_STRUCTURED_OUTPUT_FIELDS[name].check(fields[name], f"{param}.{name}")
    return validate(Tags, fields, param).to_constraint(param)


class ResponseFormat(ApiModel):
    """OpenAI's `response_format`, with the additions of vLLM and SGLang."""

    unsupported = UNSUPPORTED_STRUCTURED_OUTPUT_FIELDS

    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: NamedSchema | None = None
    schema_: Schema | None = Field(default=None, alias="schema")  # SGLang's short form of json_schema.schema
    structures: Annotated[list[Tag], Field(fail_fast=True)] | None = None
    triggers: Texts | None = None

    def to_constraint(self) -> OutputConstraint | None:
        for name, value, needed in (
            ("json_schema", self.json_schema, "json_schema"),
            ("schema", self.schema_, "json_schema"),
            ("structures", self.structures, "structural_tag"),
            ("triggers", self.triggers, "structural_tag"),
        ):
            if value is not None and self.type != needed:
                raise invalid("response_format.type", f"`response_format.{name}` needs the type {needed}")
        if self.type == "structural_tag":
            return validate(Tags, self.model_dump(by_alias=True), "response_format").to_constraint("response_format")
        if self.type == "json_schema":
            return OutputConstraint("json", self._schema(), "response_format")
        return OutputConstraint("json", _ANY_OBJECT, "response_format") if self.type == "json_object" else None

    def _schema(self) -> Schema:
        if self.json_schema is None:
            if self.schema_ is None:
                raise invalid("response_format.json_schema", "`response_format.json_schema` is required")
            return self.schema_
        if self.schema_ is not None:
            raise invalid("response_format.schema", "`response_format` has both `json_schema` and `schema`; give one")
        return self.json_schema.schema_


class StructuredOutputs(ApiModel):
    """vLLM's `structured_outputs` object."""

    unsupported = UNSUPPORTED_STRUCTURED_OUTPUT_FIELDS

    json_: Schema | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Texts | None = None
    grammar: str | None = None
    structural_tag: str | None = None

    @field_validator("json_", mode="before", json_schema_input_type=Schema | str | None)
    @classmethod
    def _parse_json_text(cls, schema: Any) -> Any:
        return load_json(schema, "structured_outputs.json") if isinstance(schema, str) else schema

    def to_constraints(self) -> list[OutputConstraint | None]:
        """Returns one entry for each field. That of an unset field is None, or has None as its value."""
        return [
            OutputConstraint("json", self.json_, "structured_outputs.json"),
            OutputConstraint("json", _ANY_OBJECT if self.json_object else None, "structured_outputs.json_object"),
            OutputConstraint("regex", self.regex, "structured_outputs.regex"),
            OutputConstraint("choice", self.choice, "structured_outputs.choice"),
            OutputConstraint("ebnf", self.grammar, "structured_outputs.grammar"),
            _read_tags(self.structural_tag, "structured_outputs.structural_tag"),
        ]


class StructuredOutputFields(ApiModel):
    """Every field of a body that can ask for structured output."""

    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs = Field(default_factory=StructuredOutputs)

    # vLLM's older names
    guided_json: Schema | None = None
    guided_regex: str | None = None
    guided_choice: Texts | None = None
    guided_grammar: str | None = None
    structural_tag: str | None = None

    # SGLang's names
    json_schema: Schema | None = None
    regex: str | None = None
    ebnf: str | None = None

    @field_validator("guided_json", "json_schema", mode="before", json_schema_input_type=Schema | str | None)
    @classmethod
    def _parse_json_text(cls, schema: Any, field: ValidationInfo) -> Any:
        return load_json(schema, field.field_name) if isinstance(schema, str) else schema

    def to_structured_output(self) -> OutputConstraint | None:
        """Returns the constraint that the body asks for, if any. Asking for two is an error."""
        if self.model_fields_set.isdisjoint(_FIELD_NAMES):
            return None
        asked = [
            self.response_format.to_constraint() if self.response_format else None,
            *self.structured_outputs.to_constraints(),
            OutputConstraint("json", self.guided_json, "guided_json"),
            OutputConstraint("regex", self.guided_regex, "guided_regex"),
            OutputConstraint("choice", self.guided_choice, "guided_choice"),
            OutputConstraint("ebnf", self.guided_grammar, "guided_grammar"),
            _read_tags(self.structural_tag, "structural_tag"),
            OutputConstraint("json", self.json_schema, "json_schema"),
            OutputConstraint("regex", self.regex, "regex"),
            OutputConstraint("ebnf", self.ebnf, "ebnf"),
        ]
        found = [constraint for constraint in asked if constraint is not None and constraint.value is not None]
        if len(found) > 1:
            raise invalid(
                found[1].param, f"`{found[0].param}` and `{found[1].param}` each ask for a structure; give one"
            )
        return found[0] if found else None


_FIELD_NAMES = frozenset(StructuredOutputFields.model_fields)
