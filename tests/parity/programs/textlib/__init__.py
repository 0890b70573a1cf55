def stem(word):
    return word[:4]
