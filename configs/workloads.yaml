# What speculation is timed on. A chat model gets `ask`; a model without a chat template continues `lead`.
# The first of each kind warms the server up.
chat:
  - ask: Tell me how to plan a week of simple dinners.
    lead: Planning a week of simple dinners starts with
  - ask: My sourdough bread comes out flat and dense. What could be the causes, and what should I try first?
    lead: When sourdough bread comes out flat and dense, the usual causes are
  - ask: Explain how vaccines train the immune system, for someone who has not studied biology.
    lead: Vaccines train the immune system by
  - ask: Write an email to my landlord about a leaking tap that has been ignored for two weeks.
    lead: Dear Sir or Madam, I am writing about the leaking tap in the kitchen, which
  - ask: Compare renting a flat with buying one, for a person who may move in five years.
    lead: For someone who may move within five years, the choice between renting and buying
  - ask: What led to the fall of the Western Roman Empire? Give the main explanations.
    lead: Historians give several explanations for the fall of the Western Roman Empire. First,
  - ask: Suggest a training plan for my first ten-kilometre run, which is in eight weeks.
    lead: An eight-week plan for a first ten-kilometre run begins with
code:
  - ask: Write a Python function that reverses the words of a sentence.
    lead: "def reverse_words(sentence):\n"
  - ask: Write a Python class for a least-recently-used cache, with get and put methods.
    lead: "class LruCache:\n    def __init__(self, capacity):\n"
  - ask: Write a JavaScript function that fetches JSON from a URL and tries again up to three times.
    lead: "async function fetchJson(url, tries = 3) {\n"
  - ask: |
      Add type hints and a docstring to this function, and give the whole of it again:

      def merge(left, right):
          result = []
          while left and right:
              result.append(left.pop(0) if left[0] <= right[0] else right.pop(0))
          return result + left + right
    lead: "def merge(left: list[int], right: list[int]) -> list[int]:\n"
  - ask: Write SQL that creates tables of customers and orders, and a query for the five customers who spent the most.
    lead: "CREATE TABLE customers (\n"
  - ask: Write a C function for binary search in a sorted array of integers, and a main function that tests it.
    lead: "int binary_search(const int *values, int count, int wanted) {\n"
  - ask: Write pytest tests for a function parse_date(text) that takes dates such as 2024-02-29.
    lead: "import pytest\n\ndef test_parse_date():\n"
