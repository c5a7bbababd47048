"""report.html"""
