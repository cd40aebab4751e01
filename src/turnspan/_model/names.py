"""Every attribute, event and metric name that turnspan emits. docs/attributes.md explains each.

The `gen_ai` attributes are those of opentelemetry-semantic-conventions 0.67b1 (schema 1.45.0), but for
three that it lacks: REASONING_LEVEL, PREVIOUS_RESPONSE_ID and CACHE_WRITE_TOKENS. The metrics keep the
released `gen_ai.client.*` names, and not the proposed `gen_ai.client.inference.*`.
"""

SCOPE = "turnspan"

# On every span
OPERATION = "gen_ai.operation.name"
AGENT_NAME = "gen_ai.agent.name"
CONVERSATION_ID = "gen_ai.conversation.id"
RUN_ID = "react.run.id"
TAG_PREFIX = "react.tag."
ERROR_TYPE = "error.type"
CONTENT_DROPPED = "react.content.dropped"

# Run
USER_ID = "user.id"
INFERRED = "react.inferred"
RUN_TURNS = "react.run.turns"
RUN_OUTCOME = "react.run.outcome"
RUN_END_REASON = "react.run.end_reason"
RUN_INPUT_TOKENS = "react.run.input_tokens"
RUN_OUTPUT_TOKENS = "react.run.output_tokens"
RUN_COST = "react.run.cost_usd"
RUN_TOTAL_COST = "react.run.total_cost_usd"
RUN_CALLS_WITHOUT_USAGE = "react.run.calls_without_usage"
RUN_CALLS_WITHOUT_PRICE = "react.run.calls_without_price"
RUN_MODEL_SECONDS = "react.run.model_seconds"
RUN_TOOL_SECONDS = "react.run.tool_seconds"
RUN_PARENT_ID = "react.run.parent_id"
REPLAY_OF = "react.replay.of"
RUN_PROGRAM = "react.run.program"
SCORE_PREFIX = "react.score."

# Turn
TURN_INDEX = "react.turn.index"
TURN_OUTCOME = "react.turn.outcome"
TURN_MODEL = "react.turn.model"  # not REQUEST_MODEL, by which backends know a model call
TURN_INPUT_TOKENS = "react.turn.input_tokens"
TURN_OUTPUT_TOKENS = "react.turn.output_tokens"
TURN_COST = "react.turn.cost_usd"
CONTEXT_ADDED_TOKENS = "react.context.added_tokens"
CONTEXT_FILL = "react.context.fill"
CACHE_MISSED_TOKENS = "react.cache.missed_tokens"
CACHE_WASTED = "react.cache.wasted_usd"
CACHE_MISS_CAUSE = "react.cache.miss_cause"
UNCERTAIN = "react.uncertain"
THOUGHT = "react.thought"
ACTION_NAME = "react.action.name"
ACTION_NAMES = "react.action.names"
ACTION_INPUT = "react.action.input"
OBSERVATION = "react.observation.text"
OBSERVATION_SHA256 = "react.observation.sha256"
OBSERVATION_BYTES = "react.observation.bytes"
OBSERVATION_SHOWN = "react.observation.shown"
ANSWER = "react.answer"
PROMPT_HASH = "react.prompt.hash"
PROMPT_SOURCE = "react.prompt.source"
TOOLS_HASH = "react.tools.hash"
PERMISSIONS_REQUIRED = "react.permissions.required"
PERMISSIONS_GRANTED = "react.permissions.granted"
PERMISSIONS_MISSING = "react.permissions.missing"
PERMISSIONS_EXCESS = "react.permissions.excess"
PERMISSIONS_VERDICT = "react.permissions.verdict"
APPROVAL_DECISION = "react.approval.decision"
APPROVAL_BY = "react.approval.by"
STATE_BEFORE = "react.state.before"
STATE_AFTER = "react.state.after"
FLAG_PREFIX = "react.flag."
FLAGGED = "react.flagged"
GUARD_RULE = "react.guard.rule"
GUARD_REASON = "react.guard.reason"
GUARD_UNMEASURED = "react.guard.unmeasured"
CHAIN_PREV = "react.chain.prev"
CHAIN_HASH = "react.chain.hash"

# Chat
PROVIDER = "gen_ai.provider.name"
SERVER_ADDRESS = "server.address"
SERVER_PORT = "server.port"
REQUEST_MODEL = "gen_ai.request.model"
TEMPERATURE = "gen_ai.request.temperature"
TOP_P = "gen_ai.request.top_p"
TOP_K = "gen_ai.request.top_k"
MAX_TOKENS = "gen_ai.request.max_tokens"
SEED = "gen_ai.request.seed"
FREQUENCY_PENALTY = "gen_ai.request.frequency_penalty"
PRESENCE_PENALTY = "gen_ai.request.presence_penalty"
CHOICE_COUNT = "gen_ai.request.choice.count"
STOP_SEQUENCES = "gen_ai.request.stop_sequences"
OUTPUT_TYPE = "gen_ai.output.type"
REASONING_LEVEL = "gen_ai.request.reasoning.level"
STREAM = "gen_ai.request.stream"
PREVIOUS_RESPONSE_ID = "gen_ai.request.previous_response.id"
RESPONSE_ID = "gen_ai.response.id"
RESPONSE_MODEL = "gen_ai.response.model"
FINISH_REASONS = "gen_ai.response.finish_reasons"
TIME_TO_FIRST_CHUNK = "gen_ai.response.time_to_first_chunk"
OPENAI_API_TYPE = "openai.api.type"
OPENAI_SERVICE_TIER = "openai.response.service_tier"
OPENAI_FINGERPRINT = "openai.response.system_fingerprint"
INPUT_TOKENS = "gen_ai.usage.input_tokens"
OUTPUT_TOKENS = "gen_ai.usage.output_tokens"
CACHE_READ_TOKENS = "gen_ai.usage.cache_read.input_tokens"
CACHE_WRITE_TOKENS = "gen_ai.usage.cache_write.input_tokens"
REASONING_TOKENS = "gen_ai.usage.reasoning.output_tokens"
CALL_COST = "react.call.cost_usd"
CALL_OUTCOME = "react.call.outcome"
INPUT_OFFSET = "react.input.offset"
INPUT_TEXT_OFFSET = "react.input.text_offset"
INPUT_MESSAGES = "gen_ai.input.messages"
OUTPUT_MESSAGES = "gen_ai.output.messages"
SYSTEM_INSTRUCTIONS = "gen_ai.system_instructions"
TOOL_DEFINITIONS = "gen_ai.tool.definitions"

# Tool
TOOL_NAME = "gen_ai.tool.name"
TOOL_TYPE = "gen_ai.tool.type"
TOOL_CALL_ID = "gen_ai.tool.call.id"
TOOL_ARGUMENTS = "gen_ai.tool.call.arguments"
TOOL_RESULT = "gen_ai.tool.call.result"
TOOL_VERSION = "react.tool.version"
TOOL_WRITES = "react.tool.writes"

# Tool on an MCP server, with SERVER_ADDRESS and SERVER_PORT
MCP_METHOD = "mcp.method.name"
MCP_PROTOCOL_VERSION = "mcp.protocol.version"
MCP_SESSION_ID = "mcp.session.id"
NETWORK_TRANSPORT = "network.transport"
NETWORK_PROTOCOL = "network.protocol.name"
PEER_NAME = "service.peer.name"
RPC_STATUS_CODE = "rpc.response.status_code"

# On spans that are imported into a journal, or sent from one
IMPORT_SOURCE = "react.import.source"  # on each record's first span: a file's name or a backend's address
IMPORT_CUT_TEXTS = "react.import.cut_texts"  # on any span: how many of its own texts were cut or dropped
PENDING = "react.pending"  # on a tool span that is sent without its turn: where it belongs, in words

# Events, and their attributes
FLAG_EVENT = "react.flag"
FLAG_NAME = "react.flag_name"
FLAG_REASON = "react.flag_reason"
EXCEPTION_EVENT = "exception"
EXCEPTION_TYPE = "exception.type"
EXCEPTION_MESSAGE = "exception.message"
EXCEPTION_STACKTRACE = "exception.stacktrace"
EVALUATION_EVENT = "gen_ai.evaluation.result"
EVALUATION_NAME = "gen_ai.evaluation.name"
EVALUATION_VALUE = "gen_ai.evaluation.score.value"
EVALUATION_LABEL = "gen_ai.evaluation.score.label"
EVALUATION_EXPLANATION = "gen_ai.evaluation.explanation"

# Metric labels that are on no span
TOKEN_TYPE = "gen_ai.token.type"
SOURCE = "react.source"

# Histograms, each with its labels. "agent" is AGENT_NAME; "model" is REQUEST_MODEL.
METRIC_TOKEN_USAGE = "gen_ai.client.token.usage"  # {token}: agent, operation, provider, model, token type
METRIC_CALL_DURATION = "gen_ai.client.operation.duration"  # s: agent, operation, provider, model, error type
METRIC_FIRST_CHUNK = "gen_ai.client.operation.time_to_first_chunk"  # s: agent, operation, provider, model
METRIC_TOOL_DURATION = "gen_ai.execute_tool.duration"  # s: agent, tool name, error type
METRIC_RUN_DURATION = "gen_ai.invoke_agent.duration"  # s: agent, run outcome
METRIC_TURN_DURATION = "react.turn.duration"  # s: agent
METRIC_RUN_TURNS = "react.run.turns"  # {turn}: agent

# Counters
METRIC_RUNS = "react.runs"  # {run}: agent, run outcome
METRIC_TURNS = "react.turns"  # {turn}: agent, turn outcome
METRIC_COST = "react.cost_usd"  # {USD}: agent, model, prompt hash
METRIC_TOKENS = "react.tokens"  # {token}: agent, model, prompt hash, token type
METRIC_CACHED_TOKENS = "react.cached_tokens"  # {token}: agent, model, prompt hash
METRIC_SOURCE_COST = "react.source.cost_usd"  # {USD}: agent, source, tool name for an observation
METRIC_CACHE_WASTED = "react.cache.wasted_usd"  # {USD}: agent, miss cause
METRIC_UNPRICED_CALLS = "react.unpriced_calls"  # {call}: agent, model
METRIC_TOOL_ERRORS = "react.tool.errors"  # {error}: agent, tool name, error type
METRIC_VERDICTS = "react.permission_verdicts"  # {call}: agent, tool name, permissions verdict
METRIC_FLAGS = "react.flags"  # {flag}: agent, flag name
METRIC_LOST_SPANS = "react.lost_spans"  # {span}: no labels
