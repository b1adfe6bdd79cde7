<?xml version="1.0" encoding="utf-8"?>
<testsuites name="zoo" tests="3" failures="0" errors="0" skipped="0">
  <testsuite name="net.py:make cpu fp32 eager" time="4.4" tests="3" failures="0" errors="0" skipped="0">
    <testcase classname="net.py:make cpu fp32 eager" name="inference outputs" />
    <testcase classname="net.py:make cpu fp32 eager" name="inference outputs by part" />
    <testcase classname="net.py:make cpu fp32 eager" name="inference layers" />
  </testsuite>
</testsuites>
