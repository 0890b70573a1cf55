<configuration>
  <property><name>mapred.reduce.tasks</name><value>3</value></property>
  <property><name>mapred.textoutputformat.separator</name><value>=</value></property>
</configuration>
