import unittest

from wordcount import count


class Counting(unittest.TestCase):
    def test_case_and_punctuation_do_not_count(self):
        self.assertEqual(count("Tea, tea; TEA."), [("tea", 3)])

    def test_an_apostrophe_stays_in_its_word(self):
        self.assertEqual(count("don't do"), [("do", 1), ("don't", 1)])
