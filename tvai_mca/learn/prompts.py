"""What a table is taught on. The prompts vary, so that it does not come to depend on one."""

from tvai_mca.eval.question_files import QUESTION

CAPTIONS = (
    "Describe this image in detail.",
    "Describe the picture briefly.",
    "What is in this photo? Name everything that you can see.",
    "Can you describe this image?",
    "Write a long description of this scene.",
    "What is happening in this picture?",
)
QUESTIONS = (
    QUESTION,
    "Does this picture show {}?",
    "Can you see {} in the photo? Answer yes or no.",
)
# Never taught. The report shows whether answers to such a prompt keep their length.
UNTAUGHT = "Tell me what this image shows."
