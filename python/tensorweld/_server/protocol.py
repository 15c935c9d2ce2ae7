"""The requests that the server takes. A field that is not here is refused."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from .errors import ApiError

MOST_CHOICES = 128
MOST_STOPS, LONGEST_STOP = 16, 256
MOST_TOOLS = 128
MOST_BIASES = 1024
MOST_TOP_LOGPROBS = 20  # TW_MAX_TOP_LOGPROBS

Stop = Annotated[str, Field(min_length=1, max_length=LONGEST_STOP)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
TopCount = Annotated[int, Field(ge=0, le=MOST_TOP_LOGPROBS)]
Count = Annotated[int, Field(ge=0, lt=1 << 31)]
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,64}$")]

Item = TypeVar("Item")
Many = Annotated[list[Item], Field(fail_fast=True)]  # or each item would make an error


class Part(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _as_meant(cls, given: Any) -> Any:
        """A null asks for nothing, whatever its field, and in JSON 2.0 is a whole number."""
        if not isinstance(given, dict):
            return given
        return {
            key: int(value) if isinstance(value, float) and value.is_integer() else value
            for key, value in given.items()
            if value is not None
        }


class StreamOptions(Part):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: Literal[False] = False


class JsonSchema(Part):
    name: str = ""
    description: str = ""
    definition: dict[str, Any] = Field({}, alias="schema")
    strict: bool = True  # the schema always holds


class ResponseFormat(Part):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class Common(Part):
    model: str | None = None
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] = 1
    max_tokens: Count | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    stop: Stop | Annotated[Many[Stop], Field(max_length=MOST_STOPS)] = []
    seed: Annotated[int, Field(ge=-(1 << 63), lt=1 << 64)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    logit_bias: Annotated[
        dict[
            Annotated[str, Field(pattern=r"^[0-9]{1,10}$")],
            Annotated[float, Field(ge=-100, le=100)],
        ],
        Field(max_length=MOST_BIASES),
    ] = {}
    response_format: ResponseFormat = ResponseFormat(type="text")
    user: str = ""  # it names the client's own user, and asks for nothing

    # Not OpenAI's, but common among servers like this one.
    top_k: Annotated[int, Field(ge=-1, lt=1 << 31)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    min_tokens: Count | None = None
    ignore_eos: bool = False
    cache_salt: Annotated[str, Field(min_length=1)] | None = None


class CompletionRequest(Common):
    prompt: str | Many[Count] | Many[str] | Many[Many[Count]]
    echo: bool = False
    logprobs: TopCount | None = None
    best_of: int | None = None


class TextPart(Part):
    type: Literal["text"]
    text: str


class FunctionCall(Part):
    name: str
    arguments: str
    parsed_arguments: Any = None  # OpenAI's client adds this copy


class ToolCall(Part):
    id: str
    type: Literal["function"] = "function"
    function: FunctionCall
    index: int = 0  # left from a stream


class Message(Part):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Many[TextPart] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Many[ToolCall] = []
    tool_call_id: str | None = None
    annotations: Annotated[list[Any], Field(max_length=0)] = []
    parsed: Any = None  # OpenAI's client adds this copy


class Function(Part):
    name: Name
    description: str = ""
    parameters: dict[str, Any] = {"type": "object", "properties": {}, "additionalProperties": False}
    strict: bool = False


class Tool(Part):
    type: Literal["function"]
    function: Function


class NamedFunction(Part):
    name: str


class NamedTool(Part):
    type: Literal["function"]
    function: NamedFunction


class ChatRequest(Common):
    messages: Annotated[Many[Message], Field(min_length=1)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopCount | None = None
    tools: Annotated[Many[Tool], Field(max_length=MOST_TOOLS)] = []
    tool_choice: Literal["none", "auto", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    store: Literal[False] = False
    chat_template_kwargs: dict[str, Any] = {}


class EmbeddingRequest(Part):
    model: str | None = None
    input: str | Many[Count] | Many[str] | Many[Many[Count]]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Count | None = None
    user: str = ""
    truncate: bool = False  # not OpenAI's


Body = TypeVar("Body", bound=Common)
Parsed = TypeVar("Parsed", bound=Part)


def parse(kind: type[Parsed], body: bytes) -> Parsed:
    try:
        return kind.model_validate_json(body.removeprefix(b"\xef\xbb\xbf"))
    except ValidationError as error:
        # Of a union's alternatives, the one that got furthest says most.
        problems = error.errors(include_url=False, include_input=False)
        own = [each for each in problems if each["loc"][:1] == problems[0]["loc"][:1]]
        worst = max(own, key=lambda each: (len(each["loc"]), not each["type"].endswith("_type")))
    is_extra = worst["type"] == "extra_forbidden"
    alternatives = {"str", "constrained-str", NamedTool.__name__}
    steps = [s for s in map(str, worst["loc"]) if "[" not in s and s not in alternatives]
    param = ".".join(steps) or None
    if is_extra:
        raise ApiError(f"{param} is not supported", param, code="unsupported_parameter")
    raise ApiError(f"{param or 'the body'}: {worst['msg']}", param)
