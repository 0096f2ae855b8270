"""The parts that all exported libraries share: names, header, metadata, linking and loading."""
