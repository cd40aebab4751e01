"""One exchange in each wire format: a model is told of one look-up, thinks, and asks for another."""

from typing import NamedTuple

from turnspan._read.formats import format_of_request


class Sample(NamedTuple):
    url: str
    request: dict
    reply: dict

    @property
    def format(self):
        return format_of_request(self.url, self.request)


SYSTEM, QUESTION, RESULT, THOUGHT, TEXT = "Be brief.", "Where is it?", "No such order", "Try 8.", "Voilà…"
FIRST, SECOND = {"order": 7}, {"order": 8}
SCHEMA = {"type": "object", "properties": {"order": {"type": "integer"}}, "required": ["order"]}
TOOLS = [{"type": "function", "function": {"name": "find", "parameters": SCHEMA}}]
OPENING = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": QUESTION}]


def _call(call_id, order):
    return {
        "id": call_id,
        "type": "function",
        "function": {"name": "find", "arguments": f'{{"order": {order}}}'},
    }


_HISTORY = [
    *OPENING,
    {"role": "assistant", "tool_calls": [_call("c1", 7)]},
    {"role": "tool", "tool_call_id": "c1", "content": RESULT},
]
CHAT = Sample(
    "/v1/chat/completions",
    {"model": "m", "messages": _HISTORY, "tools": TOOLS, "max_tokens": 50, "top_p": 0.5},
    {
        "id": "r1",
        "choices": [
            {
                "index": 0,
                "finish_reason": "tool_calls",
                "message": {
                    "role": "assistant",
                    "reasoning": THOUGHT,
                    "content": TEXT,
                    "tool_calls": [_call("c2", 8)],
                },
            }
        ],
        "usage": {"prompt_tokens": 30, "completion_tokens": 12},
    },
)
RESPONSES = Sample(
    "/v1/responses",
    {
        "model": "m",
        "instructions": SYSTEM,
        "max_output_tokens": 50,
        "top_p": 0.5,
        "tools": [{"type": "function", "name": "find", "parameters": SCHEMA}],
        "input": [
            OPENING[1],
            {"type": "function_call", "call_id": "c1", "name": "find", "arguments": '{"order": 7}'},
            {"type": "function_call_output", "call_id": "c1", "output": RESULT},
        ],
    },
    {
        "id": "r1",
        "status": "completed",
        "output": [
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": THOUGHT}]},
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": TEXT}]},
            {"type": "function_call", "call_id": "c2", "name": "find", "arguments": '{"order": 8}'},
        ],
        "usage": {"input_tokens": 30, "output_tokens": 12},
    },
)
MESSAGES = Sample(
    "/v1/messages",
    {
        "model": "m",
        "system": SYSTEM,
        "max_tokens": 50,
        "top_p": 0.5,
        "tools": [{"name": "find", "input_schema": SCHEMA}],
        "messages": [
            OPENING[1],
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "c1", "name": "find", "input": FIRST}],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": RESULT}]},
        ],
    },
    {
        "id": "r1",
        "stop_reason": "tool_use",
        "content": [
            {"type": "thinking", "thinking": THOUGHT, "signature": "s"},
            {"type": "text", "text": TEXT},
            {"type": "tool_use", "id": "c2", "name": "find", "input": SECOND},
        ],
        "usage": {"input_tokens": 30, "output_tokens": 12},
    },
)
GEMINI = Sample(
    "/v1beta/models/m:generateContent",
    {
        "systemInstruction": {"parts": [{"text": SYSTEM}]},
        "generationConfig": {"maxOutputTokens": 50, "topP": 0.5},
        "toolConfig": {"functionCallingConfig": {"mode": "AUTO"}},
        "tools": [
            {
                "function_declarations": [
                    {
                        "name": "find",
                        "parameters": {
                            **SCHEMA,
                            "type": "OBJECT",
                            "properties": {"order": {"type": "INTEGER"}},
                        },
                    }
                ]
            }
        ],
        "contents": [
            {"role": "user", "parts": [{"text": QUESTION}]},
            {"role": "model", "parts": [{"function_call": {"name": "find", "args": FIRST}}]},
            {
                "role": "user",
                "parts": [{"functionResponse": {"name": "find", "response": {"error": RESULT}}}],
            },
        ],
    },
    {
        "responseId": "r1",
        "candidates": [
            {
                "finishReason": "STOP",
                "groundingMetadata": {"webSearchQueries": ["order 8"]},
                "content": {
                    "role": "model",
                    "parts": [
                        {"text": THOUGHT, "thought": True},
                        {"text": TEXT},
                        {"functionCall": {"name": "find", "willContinue": True}, "thoughtSignature": "s"},
                        {"functionCall": {"partialArgs": [{"jsonPath": "$.order", "numberValue": 8}]}},
                    ],
                },
            }
        ],
        "usageMetadata": {
            "promptTokenCount": 30,
            "candidatesTokenCount": 8,
            "thoughtsTokenCount": 4,
            "promptTokensDetails": [{"modality": "AUDIO", "tokenCount": 5}],
        },
    },
)
INTERACTION = Sample(
    "/v1beta/interactions",
    {
        "model": "m",
        "system_instruction": SYSTEM,
        "generation_config": {"max_output_tokens": 50, "top_p": 0.5},
        "tools": [{"type": "function", "name": "find", "parameters": SCHEMA}],
        "input": [
            {"type": "user_input", "content": [{"type": "text", "text": QUESTION}]},
            {"type": "thought", "signature": "cw=="},
            {"type": "function_call", "id": "c1", "name": "find", "arguments": FIRST},
            {
                "type": "function_result",
                "call_id": "c1",
                "is_error": True,
                "result": [{"type": "text", "text": RESULT}],
            },
        ],
    },
    {
        "id": "r1",
        "status": "requires_action",
        "steps": [
            {"type": "thought", "signature": "cw==", "summary": [{"type": "text", "text": THOUGHT}]},
            {"type": "model_output", "content": [{"type": "text", "text": TEXT}]},
            {"type": "function_call", "id": "c2", "name": "find", "arguments": SECOND},
        ],
        "usage": {
            "total_input_tokens": 30,
            "total_output_tokens": 8,
            "total_thought_tokens": 4,
            "input_tokens_by_modality": [{"modality": "audio", "tokens": 5}],
        },
    },
)
LLAMA = Sample(
    "/model/m/invoke",
    {"prompt": QUESTION, "max_gen_len": 50},
    {"generation": TEXT, "prompt_token_count": 30, "generation_token_count": 12, "stop_reason": "stop"},
)
TITAN = Sample(
    "/model/m/invoke",
    {"inputText": QUESTION, "textGenerationConfig": {"maxTokenCount": 50}},
    {
        "inputTextTokenCount": 30,
        "results": [{"outputText": TEXT, "tokenCount": 12, "completionReason": "FINISH"}],
    },
)
CONVERSE = Sample(
    "/model/m/converse",
    {
        "system": [{"text": SYSTEM}, {"cachePoint": {"type": "default"}}],
        "inferenceConfig": {"maxTokens": 50, "topP": 0.5},
        "toolConfig": {"tools": [{"toolSpec": {"name": "find", "inputSchema": {"json": SCHEMA}}}]},
        "messages": [
            {"role": "user", "content": [{"text": QUESTION}]},
            {
                "role": "assistant",
                "content": [{"toolUse": {"toolUseId": "c1", "name": "find", "input": FIRST}}],
            },
            {
                "role": "user",
                "content": [
                    {"toolResult": {"toolUseId": "c1", "status": "error", "content": [{"text": RESULT}]}}
                ],
            },
        ],
    },
    {
        "stopReason": "tool_use",
        "output": {
            "message": {
                "role": "assistant",
                "content": [
                    {"reasoningContent": {"reasoningText": {"text": THOUGHT, "signature": "s"}}},
                    {"text": TEXT},
                    {"toolUse": {"toolUseId": "c2", "name": "find", "input": SECOND}},
                ],
            }
        },
        "usage": {
            "inputTokens": 10,
            "cacheReadInputTokens": 15,
            "cacheWriteInputTokens": 5,
            "outputTokens": 12,
        },
    },
)
OLLAMA = Sample(
    "/api/chat",
    {
        "model": "m",
        "tools": TOOLS,
        "options": {"num_predict": 50, "top_p": 0.5},
        "messages": [
            *OPENING,
            {"role": "assistant", "tool_calls": [{"function": {"name": "find", "arguments": FIRST}}]},
            {"role": "tool", "tool_name": "find", "content": RESULT},
        ],
    },
    {
        "model": "m",
        "done": True,
        "done_reason": "stop",
        "prompt_eval_count": 30,
        "eval_count": 12,
        "message": {
            "role": "assistant",
            "thinking": THOUGHT,
            "content": TEXT,
            "tool_calls": [{"function": {"name": "find", "arguments": SECOND}}],
        },
    },
)
OLLAMA_PROMPT = Sample(
    "/api/generate",
    {"model": "m", "system": SYSTEM, "prompt": QUESTION, "format": "json"},
    {"model": "m", "thinking": THOUGHT, "response": TEXT, "done": True, "eval_count": 12},
)
_BILLED = {"billed_units": {"input_tokens": 30, "output_tokens": 12}, "tokens": {"input_tokens": 900}}
COHERE = Sample(
    "/v2/chat",
    {"model": "m", "messages": _HISTORY, "tools": TOOLS, "max_tokens": 50, "p": 0.5},
    {
        "id": "r1",
        "finish_reason": "TOOL_CALL",
        "usage": _BILLED,
        "message": {
            "role": "assistant",
            "tool_plan": THOUGHT,
            "content": [{"type": "text", "text": TEXT}],
            "tool_calls": [_call("c2", 8)],
        },
    },
)
COHERE_V1 = Sample(
    "/v1/chat",
    {
        "model": "m",
        "preamble": SYSTEM,
        "max_tokens": 50,
        "p": 0.5,
        "message": "",
        "tools": [{"name": "find", "parameter_definitions": {"order": {"type": "int", "required": True}}}],
        "chat_history": [
            {"role": "USER", "message": QUESTION},
            {"role": "CHATBOT", "tool_calls": [{"name": "find", "parameters": FIRST}]},
        ],
        "tool_results": [{"call": {"name": "find", "parameters": FIRST}, "outputs": [{"said": RESULT}]}],
    },
    {
        "generation_id": "r1",
        "text": TEXT,
        "finish_reason": "COMPLETE",
        "tool_calls": [{"name": "find", "parameters": SECOND}],
        "meta": _BILLED,
    },
)
_HOSTED = {**MESSAGES.request, "anthropic_version": "v", "model": None}
WITH_TOOLS = [
    CHAT,
    RESPONSES,
    MESSAGES,
    GEMINI,
    INTERACTION,
    CONVERSE,
    OLLAMA,
    COHERE,
    COHERE_V1,
    MESSAGES._replace(url="/model/m/invoke-with-response-stream", request=_HOSTED),
    MESSAGES._replace(url="/publishers/anthropic/models/m:rawPredict", request=_HOSTED),
    CONVERSE._replace(url="/model/m/invoke"),
    CHAT._replace(url="/model/m/invoke"),
    COHERE_V1._replace(url="/model/m/invoke"),
]
ALL = [*WITH_TOOLS, OLLAMA_PROMPT, LLAMA, TITAN]
