"""Replicate's wire format, as thin translations onto a job. Its clients take /replicate as their base URL."""

from fastapi import APIRouter

from inkmill.api.replicate import files, models, predictions

router = APIRouter(include_in_schema=False)
router.include_router(predictions.router)
router.include_router(files.router)
router.include_router(models.router)
