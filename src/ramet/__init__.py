"""ramet"""
