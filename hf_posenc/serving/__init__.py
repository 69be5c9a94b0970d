"""One model behind the OpenAI API, on the server and the scheduler of transformers."""
