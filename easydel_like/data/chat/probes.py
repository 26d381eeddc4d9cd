"""Small chats that are rendered to learn how a template behaves.

Their texts are single characters from a private-use plane, which no template trims, escapes or
recases, so each can be found again in the rendering.
"""

from easydel_like.data.chat.messages import Message

ANSWER_MARK = "\U000f0f0f"
QUESTION_MARK = "\U000f0f0e"
RESULT_MARK = "\U000f0f0d"
CALL_ID = "call00001"

QUESTION: Message = {"role": "user", "content": QUESTION_MARK}
ANSWER: Message = {"role": "assistant", "content": ANSWER_MARK}
CALL: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [
        {
            "id": CALL_ID,
            "type": "function",
            "function": {"name": "probe", "arguments": {"key": ANSWER_MARK}},
        }
    ],
}
RESULT: Message = {"role": "tool", "content": RESULT_MARK, "name": "probe", "tool_call_id": CALL_ID}
