"""Find answers in a text, with their exact places."""

import headway

context = (
    "The Eiffel Tower stands on the Champ de Mars in Paris. Gustave Eiffel's company finished it "
    "in 1889, as the entrance to a world's fair."
)
questions = ["When was the tower finished?", "Who built it?"]

model = headway.load("distilbert/distilbert-base-cased-distilled-squad")
for question, result in zip(questions, model.answer(questions, context), strict=True):
    print(f"{question} {result.answer} (characters {result.start} to {result.end})")
