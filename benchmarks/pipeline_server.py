"""The peer: a pipeline behind FastAPI, as its tutorials write it. MODEL PORT."""

import sys

import transformers
import uvicorn
from fastapi import Body, FastAPI

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
app, pipeline = FastAPI(), transformers.pipeline("text-classification", sys.argv[1])


@app.get("/health")
def health() -> str:
    return "ok"


@app.post("/classify")
def in_threads(inputs: str = Body(embed=True)) -> dict:
    return pipeline(inputs)[0]


@app.post("/classify-in-turn")
async def in_turn(inputs: str = Body(embed=True)) -> dict:
    return pipeline(inputs)[0]


uvicorn.run(app, port=int(sys.argv[2]), log_level="error")
