"""Source-free adaptation of the plane classifier. No part of it depends on which planes a site scans."""
