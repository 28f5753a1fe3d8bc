"""OpenAI's wire format, as thin translations onto a job."""

from fastapi import APIRouter

from inkmill.api.openai import chat, images, speech, voices

router = APIRouter(tags=["OpenAI"])
router.include_router(images.router)
router.include_router(chat.router)
router.include_router(speech.router)
router.include_router(voices.router)
